"""The roadside units' learners, for the radio task."""
