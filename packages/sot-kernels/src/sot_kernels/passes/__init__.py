"""The passes that turn a program into scheduled loops over planned memory."""
