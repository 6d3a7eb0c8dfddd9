"""Fault detection under noisy sensors."""

from importlib import import_module
from types import ModuleType

from jaxfd.continuous.choosing import filter_for as filter_for
from jaxfd.continuous.gaussian.filter import GaussianFilter as GaussianFilter
from jaxfd.continuous.grid.filter import GridFilter as GridFilter
from jaxfd.continuous.hybrid import Edge as Edge
from jaxfd.continuous.hybrid import HybridSystem as HybridSystem
from jaxfd.continuous.hybrid import Mode as Mode
from jaxfd.continuous.levels.filter import LevelFilter as LevelFilter
from jaxfd.continuous.levels.system import Level as Level
from jaxfd.continuous.levels.system import LevelSystem as LevelSystem
from jaxfd.continuous.linear import LinearSystem as LinearSystem
from jaxfd.continuous.particles.filter import ParticleFilter as ParticleFilter
from jaxfd.continuous.simulation import Controller as Controller
from jaxfd.continuous.simulation import Runs as Runs
from jaxfd.continuous.simulation import simulate as simulate
from jaxfd.continuous.system import System as System
from jaxfd.core.status import Status as Status
from jaxfd.core.status import StepError as StepError
from jaxfd.detect.driver import Detector as Detector
from jaxfd.detect.explanation import Explanation as Explanation
from jaxfd.detect.results import FilterState as FilterState
from jaxfd.detect.results import Trace as Trace
from jaxfd.detect.timed import Log as Log
from jaxfd.evaluate.alarms import alarm as alarm
from jaxfd.evaluate.alarms import episodes as episodes
from jaxfd.evaluate.calibration import calibration as calibration
from jaxfd.evaluate.checking import ModelCheck as ModelCheck
from jaxfd.evaluate.checking import check_model as check_model
from jaxfd.evaluate.counting import CountingErrors as CountingErrors
from jaxfd.evaluate.counting import Windows as Windows
from jaxfd.evaluate.counting import counting_errors as counting_errors
from jaxfd.evaluate.diagnosis import DetectorDesign as DetectorDesign
from jaxfd.evaluate.diagnosis import Diagnosability as Diagnosability
from jaxfd.evaluate.diagnosis import design_detector as design_detector
from jaxfd.evaluate.diagnosis import diagnosability as diagnosability
from jaxfd.evaluate.incidents import incidents as incidents
from jaxfd.evaluate.intervals import Interval as Interval
from jaxfd.evaluate.montecarlo import simulate_error_rates as simulate_error_rates
from jaxfd.evaluate.rates import ErrorRates as ErrorRates
from jaxfd.evaluate.rates import error_rates as error_rates
from jaxfd.events.automaton import Automaton as Automaton
from jaxfd.events.automaton import AutomatonError as AutomatonError
from jaxfd.events.composition import compose as compose
from jaxfd.events.filtering.diagnoser import WindowDiagnoser as WindowDiagnoser
from jaxfd.events.filtering.filter import EventFilter as EventFilter
from jaxfd.events.patterns import Pattern as Pattern
from jaxfd.events.patterns import attach as attach
from jaxfd.events.runs import EventRuns as EventRuns
from jaxfd.events.sensor import Sensor as Sensor
from jaxfd.events.simulation import simulate_events as simulate_events
from jaxfd.events.verify.minimal import SensorSet as SensorSet
from jaxfd.events.verify.minimal import minimal_sensors as minimal_sensors
from jaxfd.events.verify.verdicts import Verification as Verification
from jaxfd.events.verify.verdicts import verify_diagnosability as verify_diagnosability
from jaxfd.events.verify.witness import Witness as Witness
from jaxfd.io.automata import read_automaton as read_automaton
from jaxfd.io.automata import write_automaton as write_automaton
from jaxfd.io.checkpoint import load_state as load_state
from jaxfd.io.checkpoint import save_state as save_state
from jaxfd.io.logs import read_log as read_log
from jaxfd.io.sensors import read_sensors as read_sensors
from jaxfd.io.sensors import write_sensors as write_sensors
from jaxfd.learn.estimation import estimate_automaton as estimate_automaton
from jaxfd.learn.fitting import Fit as Fit
from jaxfd.learn.fitting import FitWarning as FitWarning
from jaxfd.learn.fitting import fit as fit
from jaxfd.learn.levels import fit_levels as fit_levels
from jaxfd.learn.soft_errors import Objective as Objective
from jaxfd.learn.soft_errors import SmoothErrors as SmoothErrors
from jaxfd.learn.soft_errors import smooth_errors as smooth_errors
from jaxfd.learn.structure import learn_automaton as learn_automaton
from jaxfd.learn.tolerances import SmoothCounts as SmoothCounts
from jaxfd.learn.tolerances import TunedCounter as TunedCounter
from jaxfd.learn.tolerances import smooth_counts as smooth_counts
from jaxfd.learn.tolerances import tune_tolerance as tune_tolerance
from jaxfd.learn.tuning import TunedAlarm as TunedAlarm
from jaxfd.learn.tuning import tune_design as tune_design
from jaxfd.learn.tuning import tune_threshold as tune_threshold
from jaxfd.logic.monitor import Monitor as Monitor
from jaxfd.logic.requirements import load_monitor as load_monitor
from jaxfd.logic.requirements import ltl as ltl
from jaxfd.logic.requirements import read_hoa as read_hoa
from jaxfd.numpyro.failures import LikelihoodWarning as LikelihoodWarning
from jaxfd.numpyro.observations import Observations as Observations
from jaxfd.numpyro.posterior import PosteriorBand as PosteriorBand
from jaxfd.numpyro.posterior import posterior_band as posterior_band
from jaxfd.numpyro.posterior import trace_sites as trace_sites
from jaxfd.select.counting import CountingStudy as CountingStudy
from jaxfd.select.greedy import GreedyStep as GreedyStep
from jaxfd.select.monitoring import Instrument as Instrument
from jaxfd.select.monitoring import MonitoringStudy as MonitoringStudy
from jaxfd.select.problem import InfeasibleError as InfeasibleError
from jaxfd.select.results import Candidate as Candidate
from jaxfd.select.results import Front as Front
from jaxfd.select.results import Selection as Selection
from jaxfd.select.search import select_sensors as select_sensors
from jaxfd.select.search import sensor_front as sensor_front
from jaxfd.select.study import Estimates as Estimates
from jaxfd.select.study import Module as Module
from jaxfd.select.study import Study as Study

__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # on first use, since matplotlib is slow to import
        return import_module("jaxfd.plot")
    raise AttributeError(f"module 'jaxfd' has no attribute {name!r}")
