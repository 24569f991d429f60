"""Moving an existing model onto jdnn's products."""
