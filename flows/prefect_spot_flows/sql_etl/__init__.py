"""The ETL flow: files in, SQL, partitioned Parquet out."""
