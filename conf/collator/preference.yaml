name: preference
