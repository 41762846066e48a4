"""The loop of A3C and FeUdal: workers send gradients to a parameter server."""
