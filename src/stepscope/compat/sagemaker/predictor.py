"""The client of an endpoint. It finds the server by its name at each request."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import Any

from stepscope.compat.sagemaker.deserializers import BaseDeserializer, BytesDeserializer
from stepscope.compat.sagemaker.exceptions import client_error, refusal
from stepscope.compat.sagemaker.serializers import BaseSerializer, IdentitySerializer
from stepscope.compat.sagemaker.session import Session
from stepscope.format.errors import StepscopeError
from stepscope.jobs import endpoints
from stepscope.jobs.endpoints import client
from stepscope.jobs.endpoints.messages import Message

_CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"


class RuntimeClient:
    """What boto3 calls `sagemaker-runtime`."""

    def invoke_endpoint(
        self,
        *,
        EndpointName: str,
        Body: Any,
        ContentType: str | None = None,
        Accept: str | None = None,
        CustomAttributes: str | None = None,
        InferenceId: str | None = None,
        TargetVariant: str | None = None,
    ) -> dict[str, Any]:
        body = Body.read() if hasattr(Body, "read") else Body
        if not isinstance(body, (str, bytes, bytearray)):
            raise ValueError(f"a {type(body).__name__} cannot be sent as it is. Give the predictor a serializer.")
        headers = {
            "content-type": ContentType,
            "accept": Accept,
            _CUSTOM_ATTRIBUTES: CustomAttributes,
            "x-amzn-sagemaker-inference-id": InferenceId,
        }
        request = Message(
            body.encode() if isinstance(body, str) else bytes(body),
            {key: text for key, text in headers.items() if text},
        )
        try:
            answer = client.invoke(EndpointName, request)
        except StepscopeError as error:
            raise refusal("InvokeEndpoint", str(error), "ValidationError") from None
        if answer.status >= 300:
            text = answer.body.decode(errors="replace")
            cause = {"Code": "ModelError", "Message": f"the endpoint {EndpointName} answered {answer.status}: {text}"}
            facts = {"Error": cause, "OriginalStatusCode": answer.status, "OriginalMessage": text}
            raise client_error()(facts, "InvokeEndpoint")
        response = {"Body": io.BytesIO(answer.body), "ContentType": answer.headers.get("content-type", "")}
        attributes = answer.headers.get(_CUSTOM_ATTRIBUTES)
        return response if attributes is None else {**response, "CustomAttributes": attributes}


class Predictor:
    def __init__(
        self,
        endpoint_name: str,
        sagemaker_session: Session | None = None,
        serializer: BaseSerializer | None = None,
        deserializer: BaseDeserializer | None = None,
        component_name: str | None = None,
    ) -> None:
        self.endpoint_name = endpoint_name
        self.sagemaker_session = sagemaker_session or Session()
        self.serializer = serializer or IdentitySerializer()
        self.deserializer = deserializer or BytesDeserializer()
        self._content_type: str | None = None
        self._accept: str | Sequence[str] | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of the endpoint {self.endpoint_name!r}>"

    @property
    def endpoint(self) -> str:
        return self.endpoint_name

    @property
    def url(self) -> str | None:
        """Under it lie `/ping` and `/invocations`. None once the endpoint has failed."""
        try:
            url: str | None = endpoints.describe(self.endpoint_name)["url"]
        except StepscopeError as error:
            raise refusal("DescribeEndpoint", str(error)) from None
        return url

    @property
    def content_type(self) -> str:
        return self._content_type or self.serializer.CONTENT_TYPE

    @content_type.setter
    def content_type(self, value: str | None) -> None:
        self._content_type = value

    @property
    def accept(self) -> str | Sequence[str]:
        return self._accept or self.deserializer.ACCEPT

    @accept.setter
    def accept(self, value: str | Sequence[str] | None) -> None:
        self._accept = value

    def predict(
        self,
        data: Any,
        initial_args: Mapping[str, Any] | None = None,
        target_model: str | None = None,
        target_variant: str | None = None,
        inference_id: str | None = None,
        custom_attributes: str | None = None,
    ) -> Any:
        """A handler's failure raises `ClientError`, with the code `ModelError` and the handler's traceback."""
        if target_model is not None:
            raise ValueError("an endpoint serves one model here. Leave out target_model, and deploy each by itself.")
        arguments = {
            "EndpointName": self.endpoint_name,
            "ContentType": _joined(self.content_type),
            "Accept": _joined(self.accept),
            "InferenceId": inference_id,
            "CustomAttributes": custom_attributes,
            **(initial_args or {}),
            "Body": self.serializer.serialize(data),
        }
        response = RuntimeClient().invoke_endpoint(**arguments)
        return self.deserializer.deserialize(response["Body"], response["ContentType"])

    def delete_endpoint(self, delete_endpoint_config: bool = True) -> None:
        """Returns once the server has ended. The model's archive, and what a hook has recorded elsewhere, stay."""
        try:
            endpoints.delete(self.endpoint_name)
        except StepscopeError as error:
            raise refusal("DeleteEndpoint", str(error)) from None

    def delete_predictor(self, wait: bool = False) -> None:
        self.delete_endpoint()

    def delete_model(self) -> None:
        """There is nothing to delete: a model is only its archive, which stays."""


RealTimePredictor = Predictor


def _joined(types: str | Sequence[str]) -> str:
    return types if isinstance(types, str) else ", ".join(types)
