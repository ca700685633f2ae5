"""The scheduling policies, which propose who trains and by when."""
