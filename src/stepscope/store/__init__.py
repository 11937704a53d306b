"""Reading a run as tables, and sealing its journals into Parquet."""
