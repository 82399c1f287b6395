"""What a quantized weight is, and how it is packed, made and decoded."""
