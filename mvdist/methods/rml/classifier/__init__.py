"""RML for labels of which some are wrong: the published head, and the default's cross-fitted experts."""
