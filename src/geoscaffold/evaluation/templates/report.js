for (const card of document.querySelectorAll("article[data-frames]")) {
  const frames = JSON.parse(card.dataset.frames);
  const slider = card.querySelector("input");
  const button = card.querySelector("button");
  let timer = null;

  const show = (index) => {
    const [step, action, x, z, yaw] = frames[index];
    slider.value = index;
    card.style.setProperty("--frame", index);
    // A left turn is anticlockwise from above, and SVG's angles run clockwise.
    card.querySelector(".agent").setAttribute("transform", `translate(${x} ${z}) rotate(${-yaw})`);
    card.querySelector("output").textContent = `${step} of ${card.dataset.steps}: ${action}`;
  };
  const pause = () => {
    clearInterval(timer);
    timer = null;
    button.textContent = "Play";
  };
  const advance = () => (slider.valueAsNumber + 1 < frames.length ? show(slider.valueAsNumber + 1) : pause());

  slider.addEventListener("input", () => {
    pause();
    show(slider.valueAsNumber);
  });
  button.addEventListener("click", () => {
    if (timer) return pause();
    if (slider.valueAsNumber === frames.length - 1) show(0);
    timer = setInterval(advance, 160);
    button.textContent = "Pause";
  });
  show(0);
}
