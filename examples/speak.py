"""From a text to a WAV file, with a packed S2-Pro and Fish Speech's own prompts and codec."""

import argparse
from pathlib import Path

import nybble
import soundfile
import torch
from fish_speech.models.dac.inference import load_model as load_codec
from fish_speech.models.text2semantic import inference
from fish_speech.models.text2semantic.llama import DualARTransformer


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what `nybble quantize` made of S2-Pro")
    parser.add_argument("text")
    parser.add_argument("wav", type=Path)
    parser.add_argument("--frames", type=int, default=1024, help="the most, at 21.5 a second")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"

    # Fish builds the model and its tokenizer. Its own loader would pass over the packed weights.
    with torch.device(device):
        model = DualARTransformer.from_pretrained(str(options.folder), load_weights=False)
    nybble.load_into(model.bfloat16().eval(), options.folder)
    inference.generate = nybble.FishDecoder(model).generate

    responses = inference.generate_long(
        model=model,
        device=device,
        decode_one_token=None,
        text=options.text,
        max_new_tokens=options.frames,
        prompt_tokens=[],
    )
    codes = torch.cat([response.codes for response in responses if response.action == "sample"], 1)
    codec = load_codec("modded_dac_vq", options.folder / "codec.pth", device)
    sound = codec.decoder(codec.quantizer.decode(codes[None].long()))
    soundfile.write(options.wav, sound.flatten().float().cpu().numpy(), codec.sample_rate)


if __name__ == "__main__":
    main()
