"""Graphs with one node of many inputs or outputs, or one value of many readers."""

from support import parse

# The body for each of the positions `i`, and what joins the results `r{i}`. `x` has one row for each position.
_FAMILIES = {
    "concat of splits": ("p{i} = Pow(k{i}, z)  a{i}, b{i} = Split<num_outputs=2>(p{i})", "Concat<axis=0>({halves})"),
    "slices of a concat": ("p{i} = Pow(k{i}, z)  r{i} = Slice(joined, s{i}, e{i})", "Max({results})"),
    "gathers of a concat": ("p{i} = Pow(k{i}, z)  r{i} = Gather(joined, j{i})", "Sum({results})"),
    "concat of slices": ("r{i} = Slice(x, s{i}, e{i})", "Concat<axis=0>({results})"),
    "concat of identities": ("p{i} = Pow(k{i}, z)  r{i} = Identity(p{i})", "Concat<axis=0>({results})"),
    "concat of concats": ("p{i} = Pow(k{i}, z)  r{i} = Concat<axis=0>(p{i}, z)", "Concat<axis=0>({results})"),
    "sum of transposes": ("p{i} = Pow(k{i}, z)  r{i} = Transpose<perm=[1,0]>(p{i})", "Sum({results})"),
    "split and transposes": ("r{i} = Transpose<perm=[1,0]>(o{i})", "Concat<axis=1>({results})"),
    "split and activations": ("r{i} = Tanh(o{i})", "Concat<axis=0>({results})"),
    "split and slices": ("r{i} = Slice(o{i}, s0, one)", "Concat<axis=0>({results})"),
    "many scales": ("r{i} = Mul(z, k{i})", "Concat<axis=0>({results})"),
    "many products": ("w{i} = Mul(w, k{i})  r{i} = MatMul(z, w{i})", "Concat<axis=1>({results})"),
    "many gathers": ("g{i} = Gather(x, j{i})  r{i} = Unsqueeze(g{i}, s0)", "Concat<axis=0>({results})"),
    "many measures": ("p{i} = Pow(k{i}, z)  m{i} = Shape(p{i})  r{i} = Reshape(p{i}, m{i})", "Min({results})"),
    "sequence": ("p{i} = Pow(k{i}, z)  r{i} = SequenceAt(listed, j{i})", "Sum({results})"),
}
NAMES = tuple(_FAMILIES)


def wide_graph(name, width):
    each, last = _FAMILIES[name]

    def listed(text, between=", "):
        return between.join(text.format(i=i, k=1 + (i + 1) / 1e4, start=2 * i, end=2 * i + 2) for i in range(width))

    constants = listed("float k{i} = {{{k}}}, int64 j{i} = {{{start}}}, int64[1] s{i} = {{{start}}}")
    constants += ", " + listed("int64[1] e{i} = {{{end}}}")
    body = listed(each, "\n")
    if "joined" in each:
        body += f"  joined = Concat<axis=0>({listed('p{i}')})"
    if "listed" in each:
        body += f"  listed = SequenceConstruct({listed('p{i}, z')})"
    if "o{i}" in each:
        body += f"  {listed('o{i}')} = Split<num_outputs={width}>(x)"
    last = last.format(results=listed("r{i}"), halves=listed("a{i}, b{i}"))
    return parse(f"""g (float[{2 * width},3] x, float[2,3] z) => (float[] y)
        <int64[1] one = {{1}}, float[3,2] w = {{1,2,3,4,5,6}}, {constants}> {{ {body}  y = {last} }}""")
