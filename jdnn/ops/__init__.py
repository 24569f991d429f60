"""The public operations. Each validates its arguments once, describes its problem and binds a primitive."""
