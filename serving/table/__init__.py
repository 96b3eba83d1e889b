"""`hybridlm ask`: a table and a file of questions in, the table with the answers out."""
