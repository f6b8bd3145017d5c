const cards = [...document.querySelectorAll(".card")].map((card) => [card, card.textContent.toLowerCase()]);

document.getElementById("filter").addEventListener("input", (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  for (const [card, text] of cards) card.hidden = !words.every((word) => text.includes(word));
});
