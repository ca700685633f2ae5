"""Where schedulers are trained and compared: the real round loop and road, with no learning."""
