"""What log-probability does this model give these tokens?"""
