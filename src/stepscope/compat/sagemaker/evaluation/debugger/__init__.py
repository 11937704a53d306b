"""The documented conditions of SageMaker's debugger rules."""
