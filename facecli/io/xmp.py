"""Parse and edit an XMP packet in place. Properties that are not edited keep their RDF form and prefixes."""

import copy
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lxml import etree

from facecli.core.errors import FacecliError

type Element = Any  # lxml has no type annotations

NAMESPACES = {
    "x": "adobe:ns:meta/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "xml": "http://www.w3.org/XML/1998/namespace",
    "dc": "http://purl.org/dc/elements/1.1/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "crs": "http://ns.adobe.com/camera-raw-settings/1.0/",
    "darktable": "http://darktable.sf.net/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "acdsee-rs": "http://ns.acdsee.com/regions/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "MP": "http://ns.microsoft.com/photo/1.2/",
    "MPRI": "http://ns.microsoft.com/photo/1.2/t/RegionInfo#",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
}
EMPTY_PACKET = f'<x:xmpmeta xmlns:x="{NAMESPACES["x"]}"><rdf:RDF xmlns:rdf="{NAMESPACES["rdf"]}"/></x:xmpmeta>'.encode()
INVALID_XML_CHARACTER = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
STRUCT_ATTRIBUTES = {"rdf:parseType": "Resource"}


class XmpError(FacecliError):
    """The content is not XMP, or a value cannot be stored in XMP."""


def qualify_name(name: str) -> str:
    """Convert `prefix:local` to lxml's `{namespace}local`."""
    prefix, local_name = name.split(":")
    return f"{{{NAMESPACES[prefix]}}}{local_name}"


DESCRIPTION_TAG = qualify_name("rdf:Description")
SYNTAX_PREFIXES = (qualify_name("rdf:"), qualify_name("xml:"))


class XmpDocument:
    """One XMP packet. Its top-level properties may be attributes or children of several rdf:Description elements."""

    def __init__(self, content: bytes = EMPTY_PACKET) -> None:
        """Parse `content`, which the XMP specification allows in UTF-8, UTF-16 or UTF-32, with padding."""
        encoding = json.detect_encoding(content)
        is_wide = not encoding.startswith("utf-8")
        parser = etree.XMLParser(encoding="utf-8" if is_wide else None, resolve_entities=False, no_network=True)
        try:
            self._source = (content.decode(encoding).encode() if is_wide else content).strip(b"\0 \t\r\n")
            self._root = etree.fromstring(self._source, parser)
        except (etree.XMLSyntaxError, UnicodeError) as error:
            raise XmpError(f"its XMP is damaged ({getattr(error, 'msg', error)})") from error
        self._rdf: Element = next(self._root.iter(qualify_name("rdf:RDF")), None)
        if self._rdf is None:
            raise XmpError("it is XML, but not XMP")

    def serialize(self) -> bytes:
        """Return the packet in UTF-8, the only sidecar encoding that Exiv2 reads."""
        self._unify_prefixes()
        content: bytes = etree.tostring(
            self._root.getroottree(),
            encoding="utf-8",
            xml_declaration=self._source.removeprefix(b"\xef\xbb\xbf").startswith(b"<?xml"),
            pretty_print=self._source == EMPTY_PACKET,
        )
        content = content.rstrip() + b"\n"
        return content.replace(b"\n", b"\r\n") if b"\r\n" in self._source else content

    def get_text(self, name: str) -> str:
        """Return the value of the simple top-level property `name`, or "" if it is missing."""
        return next(filter(None, (get_field_text(node, name) for node in self._iterate_descriptions())), "")

    def find_properties(self, name: str) -> list[Element]:
        """Return the top-level elements named `name`. A valid packet has at most one."""
        return [element for node in self._iterate_descriptions() for element in node.iterchildren(qualify_name(name))]

    def add_property(self, name: str, attributes: dict[str, str] | None = None) -> Element:
        return add_element(
            add_element(self._rdf, "rdf:Description", {"rdf:about": self._get_about()}), name, attributes
        )

    def add_text_property(self, name: str, array_type: str, values: Sequence[str]) -> None:
        """Add `values` as an array of `array_type` (Bag, Seq or Alt), or as a simple value if that is ""."""
        element = self.add_property(name)
        if not array_type:
            element.text = values[0]
            return
        array = add_element(element, f"rdf:{array_type}")
        for value in values[:1] if array_type == "Alt" else values:
            add_element(array, "rdf:li", {"xml:lang": "x-default"} if array_type == "Alt" else None).text = value

    def merge_properties(self, source: XmpDocument, is_selected: Callable[[str], bool] = bool) -> None:
        """Copy the properties of `source` that are missing here and whose qualified name `is_selected`.

        Where both packets have an unordered array of text, such as the keywords, the result is their union.
        """
        existing = {tag: node for node in self._iterate_descriptions() for tag in _list_field_tags(node)}
        for original in source._iterate_descriptions():
            description = copy.deepcopy(original)
            for tag in _list_field_tags(description):
                if tag in existing and is_selected(tag):
                    _merge_text_bags(existing[tag].find(tag), description.find(tag))
                if tag in existing or not is_selected(tag):
                    _remove_tag(description, tag)
            if tags := _list_field_tags(description):
                description.attrib.pop("about", None)
                description.set(qualify_name("rdf:about"), self._get_about())
                self._rdf.append(description)
                existing |= dict.fromkeys(tags, description)

    def _unify_prefixes(self) -> None:
        """Use only the first prefix of each namespace: Exiv2 rejects a packet in which a namespace has two."""
        first_prefixes: dict[str, str] = {}
        conflicts = {}
        for _, (prefix, namespace) in etree.iterwalk(self._root, events=("start-ns",)):
            if prefix and first_prefixes.setdefault(namespace, prefix) != prefix:
                conflicts[first_prefixes[namespace]] = namespace
        if conflicts:
            etree.cleanup_namespaces(self._root, top_nsmap=conflicts, keep_ns_prefixes=first_prefixes.values())

    def _iterate_descriptions(self) -> Iterator[Element]:
        yield from self._rdf.iterchildren(etree.Element)

    def _get_about(self) -> str:
        """Return the value of rdf:about, which must be the same in every top-level description."""
        return str(self._rdf.xpath("string(*/@rdf:about[. != ''])", namespaces={"rdf": NAMESPACES["rdf"]}))


def add_element(parent: Element, name: str, attributes: dict[str, str] | None = None) -> Element:
    """Append an element to `parent`. `name` and the keys of `attributes` have the form `prefix:local`."""
    attributes = attributes or {}
    prefixes = sorted({key.partition(":")[0] for key in (name, *attributes)} - {"xml"})
    return etree.SubElement(
        parent,
        qualify_name(name),
        {qualify_name(key): value for key, value in attributes.items()},
        {prefix: NAMESPACES[prefix] for prefix in prefixes},
    )


def find_field(struct: Element, name: str) -> Element | None:
    """Return the field `name` of `struct` if it is written as an element."""
    return _get_field_parent(struct).find(qualify_name(name))


def get_field_text(struct: Element, name: str) -> str:
    """Return the value of the simple field `name`, whether an attribute or an element, or "" if it is missing."""
    field = find_field(struct, name)
    text = _get_field_parent(struct).get(qualify_name(name), "") if field is None else "".join(field.itertext())
    return str(text).strip()


def set_field_text(struct: Element, name: str, text: str) -> None:
    """Set the simple field `name` in the form that it already has. An empty `text` removes the field."""
    if invalid := INVALID_XML_CHARACTER.search(text):
        raise XmpError(f"XML cannot store the character U+{ord(invalid[0]):04X} in {text!r}")
    parent = _get_field_parent(struct)
    if not text:
        _remove_tag(parent, qualify_name(name))
    elif qualify_name(name) in parent.attrib:
        parent.set(qualify_name(name), text)
    else:
        field = ensure_field(struct, name)
        field.clear(keep_tail=True)
        field.text = text


def ensure_field(struct: Element, name: str) -> Element:
    """Return the element of the field `name`, after adding an empty one if it is missing."""
    field = find_field(struct, name)
    if field is not None:
        return field
    parent = _allow_child_fields(struct)
    parent.attrib.pop(qualify_name(name), None)
    return add_element(parent, name)


def ensure_array(field: Element) -> Element:
    """Return the rdf:Bag or rdf:Seq of `field`, after adding a Bag if the field is empty."""
    array = next(field.iterchildren(etree.Element), None)
    if array is not None:
        return array
    field.clear(keep_tail=True)
    return add_element(field, "rdf:Bag")


def list_array_items(field: Element | None) -> list[Element]:
    return [] if field is None else list(field.iterfind(f"*/{qualify_name('rdf:li')}"))


def merge_struct(target: Element, duplicate: Element) -> None:
    """Move the fields that `target` lacks, and the array items, out of `duplicate`, and remove that element."""
    parent = _allow_child_fields(target)
    source = _get_field_parent(duplicate)
    for tag in _list_field_tags(source):
        field = source.find(tag)
        if tag not in _list_field_tags(parent):
            if field is None:
                etree.SubElement(parent, tag, nsmap=source.nsmap).text = source.get(tag)
            else:
                parent.append(field)
        elif (items := list_array_items(field)) and parent.find(tag) is not None:
            ensure_array(parent.find(tag)).extend(items)
    duplicate.getparent().remove(duplicate)


def _get_field_parent(struct: Element) -> Element:
    """Return the element that holds the fields of `struct`: RDF allows an rdf:Description around them."""
    return next(struct.iterchildren(DESCRIPTION_TAG), struct)


def _allow_child_fields(struct: Element) -> Element:
    """Return the field parent of `struct`, converted if necessary to an RDF form that allows child elements."""
    parent = _get_field_parent(struct)
    if parent.tag == DESCRIPTION_TAG or qualify_name("rdf:parseType") in parent.attrib:
        return parent
    attribute_tags = [tag for tag in struct.attrib if not tag.startswith(SYNTAX_PREFIXES)]
    if not attribute_tags:
        struct.set(qualify_name("rdf:parseType"), "Resource")
        return struct
    description = add_element(struct, "rdf:Description")
    for tag in attribute_tags:
        description.set(tag, struct.attrib.pop(tag))
    return description


def _list_field_tags(parent: Element) -> list[str]:
    tags = [*parent.attrib, *(child.tag for child in parent.iterchildren(etree.Element))]
    return [tag for tag in tags if tag.startswith("{") and not tag.startswith(SYNTAX_PREFIXES)]


def _remove_tag(parent: Element, tag: str) -> None:
    parent.attrib.pop(tag, None)
    for child in parent.findall(tag):
        parent.remove(child)


def _merge_text_bags(target: Element | None, source: Element | None) -> None:
    bag = None if target is None else target.find(qualify_name("rdf:Bag"))
    if bag is not None:
        values = {item.text for item in bag}
        bag.extend(item for item in list_array_items(source) if len(item) == 0 and item.text not in values)
