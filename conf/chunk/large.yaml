size: 8192
