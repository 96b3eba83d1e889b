"""A model's files, from the hub or a folder, into its weights on the device."""
