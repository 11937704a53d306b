"""The name of the image that the service would run a built-in rule in. It is echoed, and never pulled."""

from __future__ import annotations

from stepscope.format.home import LOCAL_ACCOUNT

framework_name = "debugger"

_ACCOUNTS = {
    "af-south-1": "314341159256", "ap-east-1": "199566480951", "ap-northeast-1": "430734990657",
    "ap-northeast-2": "578805364391", "ap-northeast-3": "479947661362", "ap-south-1": "904829902805",
    "ap-southeast-1": "972752614525", "ap-southeast-2": "184798709955", "ca-central-1": "519511493484",
    "cn-north-1": "618459771430", "cn-northwest-1": "658757709296", "eu-central-1": "482524230118",
    "eu-north-1": "314864569078", "eu-south-1": "563282790590", "eu-west-1": "929884845733",
    "eu-west-2": "250201462417", "eu-west-3": "447278800020", "me-south-1": "986000313247",
    "sa-east-1": "818342061345", "us-east-1": "503895931360", "us-east-2": "915447279597",
    "us-gov-west-1": "515509971035", "us-west-1": "685455198987", "us-west-2": "895741380848",
}  # fmt: skip


def get_rule_container_image_uri(name: str | None = None, region: str | None = None) -> str:
    """Takes `(name, region)`, or only the region, as before version 2.180. Every region will do, and none too."""
    if region is None and name is not None and name.islower():  # The names of built-in rules have capitals.
        region = name
    region = region or "us-east-1"
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    return f"{_ACCOUNTS.get(region, LOCAL_ACCOUNT)}.dkr.ecr.{region}.{domain}/sagemaker-debugger-rules:latest"
