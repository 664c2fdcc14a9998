"""3x3 convolution by Winograd's algorithm."""
