"""From typed records to examples that fit the model. Start at `encoder`."""
