"""The documented conditions of SageMaker's profiler rules, and the JSON that each reports."""
