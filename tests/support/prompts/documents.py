"""Documents as clients send them, and the messages that they become."""

import anyio

from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.openai.chat import Chat
from qmlxd.core.images import ImageConfig
from qmlxd.prompt.files.layout import DocumentModel
from qmlxd.prompt.files.processor import DocumentProcessor
from tests.support import user
from tests.support.prompts.pictures import b64

MODEL = DocumentModel("m", 1000, None, lambda text: len(text.split()))


def read(adapter, **fields):
    request = adapter(fields, "m").request
    return anyio.run(DocumentProcessor(None).process, request, MODEL, MODEL.context)[-1]


def text_of(part):
    return read(Messages, messages=[user([part])]).text


def file(data, name=None):
    return {"type": "file", "file": {"file_data": data, "filename": name}}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "c", "content": content, **fields}


def output(content):
    return {"type": "function_call_output", "call_id": "c", "output": content}


HALF = (0.5, 0.5, 0.5)
BLIND = DocumentModel("m", 10_000, None, lambda text: len(text.split()))
SEEING = BLIND._replace(vision=ImageConfig(32, 4096, 100 * 1024, HALF, HALF))


async def message_of(documents, data, model=BLIND):
    part = {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{b64(data)}"}}
    (message,) = await documents.process(Chat({"messages": [user([part])]}, "m").request, model, model.context)
    await documents.caught_up()
    return message
