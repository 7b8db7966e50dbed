"""BatchNorm inside rolled loops, on the MNIST digits of LeCun, Cortes and Burges."""
