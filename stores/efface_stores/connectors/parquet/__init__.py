"""The parts of the Parquet connector."""
