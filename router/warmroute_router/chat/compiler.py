"""Compiles a template to faster Python than Jinja does, with the same output.

`message.role` and `loop.last` are read in place, without a call to the sandbox, and listings of tools are remembered.
"""

from jinja2 import Environment, Template, nodes
from jinja2.compiler import CodeGenerator, Frame

from warmroute_router.chat.listings import Listing, ListingMemo, find_listing
from warmroute_router.chat.sandbox import DICT_ATTRIBUTES

_LOOP_ATTRIBUTES = frozenset({"first", "index", "index0", "last", "length", "nextitem", "previtem"})


def compile_template(source: str, environment: Environment, texts: ListingMemo) -> Template:
    """The environment must be this template's alone."""
    listings: list[Listing] = []
    environment.extend(listings=listings, listing_texts=texts)
    environment.code_generator_class = _Generator
    return environment.from_string(source)


class _Generator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._template = node
        super().visit_Template(node, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        """An owner of any other type, and a key that is missing, are still left to the sandbox."""
        name = node.attr
        if name in DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
            return
        owner = self.temporary_identifier()
        if name in _LOOP_ATTRIBUTES:
            value = f"{owner}.{name}"
            condition = "is LoopContext"
        else:
            value = f"{owner}[{name!r}]"
            condition = f"is dict and {name!r} in {owner}"
        self.write(f"({value} if type({owner} := ")
        self.visit(node.node, frame)
        self.write(f") {condition} else environment.getattr({owner}, {name!r}))")

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        listing = find_listing(node, self._template)
        if listing is None:
            super().visit_For(node, frame)
            return
        key = self._write_key(listing, frame)
        text = self.temporary_identifier()
        self.writeline(f"{text} = environment.listing_texts.get({key})")
        self.writeline(f"if {text} is None:")
        self.indent()
        buffered = frame.copy()
        self.buffer(buffered)
        super().visit_For(node, buffered)
        self.writeline(f"{text} = concat({buffered.buffer})")
        self.writeline(f"if {key}: environment.listing_texts.keep({{{key}: {text}}})")
        self.outdent()
        self.simple_write(text, frame, node)

    def _write_key(self, listing: Listing, frame: Frame) -> str:
        """Gives the variable that holds it."""
        listings: list[Listing] = vars(self.environment)["listings"]
        listings.append(listing)
        values = ", ".join(frame.symbols.find_ref(name) or f"resolve({name!r})" for name in listing.own_names)
        key = self.temporary_identifier()
        self.writeline(f"{key} = environment.listings[{len(listings) - 1}].key(context, [{values}])")
        return key
