"""Says which texts a request's grammar allows."""

from dataclasses import replace

import msgspec
from cachetools import cached

from qmlxd.core.request import Request, Tool, ToolChoice
from qmlxd.engine.loading.tokenizer import load_tokenizer_bundle
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.reply.grammar.constraint import constraint_of, write
from qmlxd.reply.grammar.matcher import GrammarCompiler

write_cached = cached({}, key=msgspec.json.encode)(write)  # as the daemon does, in `grammar_process`


class Judge:
    def __init__(self, model):
        text = load_tokenizer_bundle(model)
        text.tokenizer.add_tokens(["<parameter=a>", "</parameter>"])
        self.output_format = text.output_format
        self.size = len(text.tokenizer) + 9
        self.tokenizer = Tokenizer(text.tokenizer, text.output_format)
        self.grammars = GrammarCompiler(text.tokenizer, self.tokenizer.token_bytes, self.size, text.output_format)

    def of_tools(self, *schemas, calls="qwen_xml"):
        tools = [Tool(f"read{n or ''}", "", schema) for n, schema in enumerate(schemas)]
        request = Request(tools=tools, tool_choice=ToolChoice("required"))
        return write(constraint_of(request, replace(self.output_format, name=calls)))

    def constraint(self, schema):
        return constraint_of(Request(schema=schema), self.output_format)

    def accepts(self, lark, reply):
        grammar = self.grammars.compile(lark)
        for token in self.tokenizer.encode(reply + "<|im_end|>").tolist():
            if not grammar.mask()[token // 8] >> token % 8 & 1:
                return False
            if token not in self.output_format.eos:
                grammar.advance(token)
        return True
