name: vlm
