// Names a conversation so that it can be told from those that open alike.

const ALIKE_CHARACTERS = 28; // a narrow row shows little more
const PREFIX_CHARACTERS = 16;
const WHOLE_NAME_CHARACTERS = 22;
const TAIL_CHARACTERS = 8;
const words = new Intl.Segmenter(undefined, { granularity: "word" });

// An opening without the middle of what it shares with another, so that the words that differ show.
export function titleAmong(opening, openings) {
  const others = openings.filter((other) => other && other !== opening);
  const shared = Math.max(0, ...others.map((other) => sharedLength(opening, other)));
  if (shared < ALIKE_CHARACTERS || shared === opening.length) return opening;
  const segments = words.segment(opening);
  const prefix = opening.slice(0, segments.containing(PREFIX_CHARACTERS).index).trimEnd();
  const rest = opening.slice(segments.containing(shared - TAIL_CHARACTERS).index).trimStart();
  return `${prefix} \u2026 ${rest}`;
}

// A session's name, or of a long one as much of its end as no other has. UUIDs of one day often begin alike.
export function tagAmong(name, names) {
  const characters = [...name];
  if (characters.length <= WHOLE_NAME_CHARACTERS) return name;
  for (let length = TAIL_CHARACTERS; length < characters.length; length += 1) {
    const tail = characters.slice(-length).join("");
    if (!names.some((other) => other !== name && other.endsWith(tail))) return `\u2026${tail}`;
  }
  return name;
}

function sharedLength(one, other) {
  let length = 0;
  while (length < one.length && one[length] === other[length]) length += 1;
  return length;
}
