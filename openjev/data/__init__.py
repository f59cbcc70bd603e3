"""Reading tables and labelled examples."""
