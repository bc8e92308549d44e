"""`mla_prolog`: from hidden states to MLA's query and its cache."""
