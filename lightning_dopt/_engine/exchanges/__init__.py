"""What workers exchange: means, gathers, neighbours' models and gradients, and the callbacks around them."""
