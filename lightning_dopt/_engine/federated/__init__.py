"""Federated rules: rounds, clients, the server and their data."""
