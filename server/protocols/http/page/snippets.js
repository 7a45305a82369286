// The call that the page makes, as code to paste. File and model names are anyone's text, so each
// is quoted for the language that will read it.

const literal = JSON.stringify; // a JSON string is a Python string too

function shell(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

// curl reads ; and , in a name as its own syntax, and - as standard input.
function curlPath(name) {
  if (/^\w[\w.-]*$/.test(name)) return name;
  return `"./${name.replace(/["\\]/g, "\\$&")}"`;
}

export function curl({ names, parameters, locked }) {
  const { model, ...options } = parameters;
  const lines = [
    `curl ${shell(new URL("v1/detect", location.href).href)}`,
    ...(locked ? ['-H "Authorization: Bearer $SSDSERVE_TOKEN"'] : []),
    ...names.map((name) => `-F ${shell(`image=@${curlPath(name)}`)}`),
    `${/^[\w.-]+$/.test(model) ? "-F" : "--form-string"} ${shell(`model=${model}`)}`,
    ...Object.entries(options).map(([name, value]) => `-F ${name}=${value}`),
  ];
  return lines.join(" \\\n  ");
}

export function python({ names, parameters, locked, grpcPort }) {
  const security = [
    ...(location.protocol === "https:" ? ["tls=True"] : []),
    ...(locked ? ['token=os.environ["SSDSERVE_TOKEN"]'] : []),
  ].join(", ");
  const { model, min_score, max_detections, tiles } = parameters;
  return [
    ...(locked ? ["import os"] : []),
    "import ssdserve",
    "",
    `address = ${literal(`${location.hostname}:${grpcPort}`)}`,
    ...(security ? [`security = ssdserve.Security(${security})`] : []),
    `with ssdserve.Client(address${security ? ", security" : ""}) as client:`,
    "    results = client.detect(",
    ...list(names.map((name) => literal(name))).map((line) => `        ${line}`),
    `        model=${literal(model)},`,
    `        min_score=${min_score},`,
    ...(max_detections ? [`        max_detections=${max_detections},`] : []),
    ...(tiles ? [`        tiles=(${tiles.replace("x", ", ")}),`] : []),
    "    )",
    "for result in results:",
    "    print(result.to_dict())",
  ].join("\n");
}

function list(items) {
  return items.length === 1 ? [`[${items[0]}],`] : ["[", ...items.map((i) => `    ${i},`), "],"];
}
