"""The inputs that a program is run on besides its example: what each input means, and which values it may take."""
