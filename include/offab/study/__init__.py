"""Studies that test which offline metrics predict the results of an online test."""
