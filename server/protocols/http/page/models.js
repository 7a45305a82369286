// The server's models as choices. `det` follows the highest version, and `det@1` stays on one.

// Maps what a request would call each choice to its model and its caption.
export function choicesOf(models) {
  const choices = new Map();
  for (const model of models.toReversed()) { // the server lists a model's versions lowest first
    const { name, version, digest } = model;
    const numbered = version !== digest;
    const caption = numbered ? `${name} (the highest version, now ${version})` : name;
    if (!choices.has(name)) choices.set(name, { model, caption });
    if (numbered) choices.set(`${name}@${version}`, { model, caption: `${name}@${version}` });
  }
  const place = ([, { model }]) => models.findIndex(({ name }) => name === model.name);
  return new Map([...choices].sort((one, other) => place(one) - place(other)));
}

export function describe({ version, input_width, input_height, labels, engine, precision }) {
  const kinds = labels.length === 1 ? "1 label" : `${labels.length} labels`;
  const runs = precision ? `${engine} engine in ${precision}` : `${engine} engine`;
  return `Version ${version}, ${input_width} × ${input_height} input, ${kinds}, ${runs}`;
}
