name: serving
