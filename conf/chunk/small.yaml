size: 128
