//! MP3, FLAC and Ogg Vorbis, which symphonia decodes.

use std::io::{Cursor, ErrorKind};
use std::panic::catch_unwind;
use std::path::Path;

use symphonia::core::audio::GenericAudioBufferRef;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_MP1, CODEC_ID_MP2, CODEC_ID_MP3, CODEC_ID_OPUS};
use symphonia::core::codecs::audio::{AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error as Failure;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;
use symphonia::core::units::Duration;

use super::audio::Recording;
use crate::error::{Error, Result};
use crate::memory::check_room;

const FORMATS: &str = "WAV, MP3, FLAC or Ogg Vorbis";
/// Of each channel: 6 hours at 48 kHz. A few bytes of FLAC can stand for thousands of samples.
const MAX_SAMPLES: u64 = 1 << 30;
/// Where the signatures of other formats lie. Their bytes could pass for frames of MP3.
const OTHER_FORMATS: [(usize, &[u8], &str); 7] = [
    (4, b"ftyp", "MP4 or M4A"),
    (0, b"\x1a\x45\xdf\xa3", "WebM or Matroska"),
    (0, b"FORM", "AIFF"),
    (0, b"#!AMR", "AMR"),
    (0, b"\x30\x26\xb2\x75", "WMA"),
    (0, b"\xff\xf1", "AAC"),
    (0, b"\xff\xf9", "AAC"),
];
/// So many unreadable packets in a row that begin alike are sound of another kind, and not damage or a tag.
const RUN_OF_ANOTHER_KIND: usize = 8;

fn not_implemented(name: &Path, format: &str) -> Error {
    Error::unsupported(Error::file(
        name,
        format!("it is {format}, which is not implemented; convert it to {FORMATS}"),
    ))
}

/// All that can be decoded of a file, without the encoder's delay and padding. Errors call it `name`.
pub(super) fn decode(name: &Path, file: &[u8]) -> Result<Recording> {
    for (at, signature, format) in OTHER_FORMATS {
        if file.get(at..).is_some_and(|rest| rest.starts_with(signature)) {
            return Err(not_implemented(name, format));
        }
    }
    // symphonia asserts some of what a damaged file can break.
    catch_unwind(|| decode_packets(name, file))
        .unwrap_or_else(|_| Err(Error::file(name, "it is damaged, and the decoder has failed on it")))
}

fn decode_packets(name: &Path, file: &[u8]) -> Result<Recording> {
    let source = MediaSourceStream::new(Box::new(Cursor::new(file)), Default::default());
    let mut reader = symphonia::default::get_probe()
        .probe(&Hint::new(), source, Default::default(), Default::default())
        .map_err(|failure| Error::file(name, format!("it cannot be read as {FORMATS}: {failure}")))?;
    let mut stream = Stream::open(name, reader.as_ref())?;
    let mut sound = Sound::new(name, stream.rate);
    let mut stated_samples = stream.stated_samples();
    let mut is_cut_short = false;
    loop {
        match reader.next_packet() {
            Ok(Some(packet)) if packet.track_id == stream.track.id => {
                stream.decode_into(packet, &mut sound)?
            }
            Ok(Some(_)) => {}
            Ok(None) => break,
            // Ogg files may be joined.
            Err(Failure::ResetRequired) => {
                stream = Stream::open(name, reader.as_ref())?;
                stated_samples += stream.stated_samples();
            }
            Err(Failure::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                is_cut_short = true;
                break;
            }
            Err(failure) => return Err(sound.error(format_args!("it is damaged ({failure})"))),
        }
    }
    let is_whole = !is_cut_short && sound.recording.samples.len() as u64 >= stated_samples;
    sound.finish(is_whole)
}

/// A track of sound with its decoder.
struct Stream {
    track: Track,
    rate: u32,
    is_mp3: bool,
    decoder: Box<dyn AudioDecoder>,
}

impl Stream {
    fn open(name: &Path, reader: &dyn FormatReader) -> Result<Self> {
        let no_sound = || Error::file(name, format!("it has no sound in {FORMATS}"));
        let track = reader.default_track(TrackType::Audio).ok_or_else(no_sound)?;
        let codec = track.codec_params.as_ref().and_then(|codec| codec.audio()).ok_or_else(no_sound)?;
        match codec.codec {
            CODEC_ID_OPUS => return Err(not_implemented(name, "Opus")),
            CODEC_ID_MP1 | CODEC_ID_MP2 => return Err(not_implemented(name, "MP1 or MP2")),
            _ => {}
        }
        let decoder = symphonia::default::get_codecs()
            .make_audio_decoder(codec, &AudioDecoderOptions::default().gapless(true))
            .map_err(|failure| Error::file(name, format!("its sound cannot be decoded: {failure}")))?;
        let rate = codec.sample_rate.ok_or_else(no_sound)?;
        let stream = Self { track: track.clone(), rate, is_mp3: codec.codec == CODEC_ID_MP3, decoder };
        check_length(name, stream.stated_samples())?;
        Ok(stream)
    }

    /// 0 if it is unknown. For an MP3 without LAME's tag, symphonia only guesses it.
    fn stated_samples(&self) -> u64 {
        if self.is_mp3 && self.track.delay.is_none() { 0 } else { self.track.num_frames.unwrap_or(0) }
    }

    fn decode_into(&mut self, mut packet: Packet, sound: &mut Sound) -> Result<()> {
        // symphonia would drop all that follows the end that it expects: a second file, or what its guess has missed.
        if self.is_mp3 && packet.trim_end.get() > self.track.padding.unwrap_or(0).into() {
            packet.trim_end = Duration::ZERO;
        }
        match self.decoder.decode(&packet) {
            Ok(decoded) => sound.append(&decoded),
            Err(failure) => sound.skip(&packet, &failure),
        }
    }
}

fn check_length(name: &Path, samples: u64) -> Result<()> {
    if samples > MAX_SAMPLES {
        return Err(Error::file(name, format!("it has more than {MAX_SAMPLES} samples, which is the limit")));
    }
    Ok(())
}

/// What has been decoded so far.
struct Sound<'a> {
    name: &'a Path,
    recording: Recording,
    /// Those of one packet.
    interleaved: Vec<f32>,
    decoded_packets: usize,
    skipped_packets: usize,
    /// How the last packets begin if they were skipped, and how many in a row begin so.
    run: Option<([u8; 2], usize)>,
}

impl<'a> Sound<'a> {
    fn new(name: &'a Path, rate: u32) -> Self {
        let recording = Recording { samples: Vec::new(), rate };
        Self { name, recording, interleaved: Vec::new(), decoded_packets: 0, skipped_packets: 0, run: None }
    }

    fn seconds(&self) -> f64 {
        self.recording.samples.len() as f64 / f64::from(self.recording.rate.max(1))
    }

    fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::file(self.name, format!("after {:.1} seconds {problem}", self.seconds()))
    }

    /// Adds the mean of the channels.
    fn append(&mut self, decoded: &GenericAudioBufferRef) -> Result<()> {
        let rate = decoded.spec().rate();
        if rate != self.recording.rate {
            return Err(
                self.error(format_args!("its rate changes from {} to {rate} Hz", self.recording.rate))
            );
        }
        let samples = &mut self.recording.samples;
        let needed = samples.len() + decoded.frames();
        check_length(self.name, needed as u64)?;
        if needed > samples.capacity() {
            check_room(needed.saturating_mul(2 * size_of::<f32>()))?;
        }
        let channels = decoded.num_planes().max(1);
        decoded.copy_to_vec_interleaved(&mut self.interleaved);
        let frames = self.interleaved.chunks_exact(channels);
        // A damaged frame of MP3 can be hundreds of times too loud, and would drown the rest of a spectrogram.
        samples.extend(frames.map(|frame| (frame.iter().sum::<f32>() / channels as f32).clamp(-1.0, 1.0)));
        self.decoded_packets += 1;
        self.run = None;
        Ok(())
    }

    /// Leaves out a packet that cannot be decoded, as players do. In an MP3 it may be part of a picture.
    fn skip(&mut self, packet: &Packet, failure: &Failure) -> Result<()> {
        let start = packet.data.first_chunk().copied().unwrap_or_default();
        let count = match self.run {
            Some((last, count)) if last == start => count + 1,
            _ => 1,
        };
        if count == RUN_OF_ANOTHER_KIND {
            return Err(
                self.error(format_args!("it is damaged, or its rate or its channels change ({failure})"))
            );
        }
        self.run = Some((start, count));
        self.skipped_packets += 1;
        Ok(())
    }

    /// `is_whole` is whether all samples are there that the file has announced.
    fn finish(self, is_whole: bool) -> Result<Recording> {
        let is_flawless = is_whole && self.skipped_packets == 0;
        if self.skipped_packets > self.decoded_packets {
            return Err(Error::file(
                self.name,
                format!("most of it cannot be decoded: it is damaged, or is not {FORMATS}"),
            ));
        }
        if self.recording.samples.is_empty() {
            return Err(Error::file(
                self.name,
                "it has no sound that can be decoded: it is empty, cut short or damaged",
            ));
        }
        if !is_flawless {
            log::warn!(
                "{} is cut short or damaged; {:.1} seconds could be read",
                self.name.display(),
                self.seconds()
            );
        }
        Ok(self.recording)
    }
}
