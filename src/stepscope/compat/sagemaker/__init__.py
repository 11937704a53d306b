"""The names of the SageMaker Python SDK, version 2, translated onto local jobs."""
