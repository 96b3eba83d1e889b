"""`hybridlm serve`: one engine thread behind two gRPC services."""
