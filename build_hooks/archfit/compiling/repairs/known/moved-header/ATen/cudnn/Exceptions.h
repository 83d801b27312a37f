// It was empty.
