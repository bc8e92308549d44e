"""Every operation in plain NumPy: the path that CPU arrays take."""
