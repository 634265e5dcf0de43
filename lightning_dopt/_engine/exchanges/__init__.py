"""What workers exchange: means, gathers, neighbours' models and gradients. They take rows and a link."""
