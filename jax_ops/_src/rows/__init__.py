"""What softmax, the losses and the channel normalisations share: reductions of rows."""
