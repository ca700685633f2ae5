"""Deployment on real hosts: their keys, their compose files and the services that they run."""
