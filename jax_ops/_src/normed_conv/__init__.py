"""A convolution with the batch norms around it inside. It has no public function."""
