// torch's header of this name was empty.
