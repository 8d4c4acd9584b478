//! Sends each request to a lane, and gives each idle device a batch from one.

use hotberth_sdk::serving::{DeviceId, Plan, Round};

use crate::config::{Config, Discipline, Routing};
use crate::lane::Offer;
use crate::layout::Layout;
use crate::sessions::Session;

/// A batch with this ripeness is as good as waiting could make it.
const RIPE: f64 = 0.98;

#[derive(Default)]
pub struct Dispatcher(Layout);

impl Dispatcher {
    pub fn dispatch(
        &mut self,
        round: &mut Round,
        config: &Config,
        sessions: &[Session],
        plan: &Plan,
    ) {
        let Self(layout) = self;
        layout.stranded.forget_departures(round);
        layout.lanes.iter_mut().for_each(|lane| lane.queue.forget_departures(round));
        if round.has_pool_changed() {
            let old = std::mem::replace(layout, Layout::new(round.pool(), config, sessions, plan));
            layout.inherit(old);
        }
        round.arrivals().iter().for_each(|&request| layout.route(request));

        let now = round.now();
        layout.lanes.iter_mut().flat_map(|lane| lane.shed(now)).for_each(|it| round.shed(it));
        for device in round.idle_devices() {
            if self.0.lanes.iter().all(|lane| lane.queue.first().is_none()) {
                break;
            }
            self.serve(round, config, device.id);
        }
    }

    fn serve(&mut self, round: &mut Round, config: &Config, device: DeviceId) {
        let Layout { lanes, seats, .. } = &mut self.0;
        let Some(seats) = seats.get_mut(&device) else { return };
        let now = round.now();
        let mut offers = seats.iter().enumerate().filter_map(|(position, seat)| {
            let offer = lanes[seat.lane].offer(now, &seat.table, seat.cap)?;
            if config.discipline == Discipline::Deferred && offer.ripeness < RIPE {
                round.wake_at(offer.ripe_at);
                return None;
            }
            Some((position, offer))
        });
        // Ripe batches go by urgency. The others, which only fill idle time, go by ripeness.
        let rank = |&(_, offer): &(usize, Offer)| (-offer.ripeness.min(RIPE), offer.start_by);
        let choice = match config.routing {
            Routing::Central => offers.reduce(|a, b| if rank(&b) < rank(&a) { b } else { a }),
            Routing::Fixed => offers.next(),
        };
        let Some((position, offer)) = choice else { return };
        round.run(device, lanes[seats[position].lane].queue.take(offer.rows));
        // As in the paper, the device goes round its models.
        if config.routing == Routing::Fixed {
            seats.rotate_left(position + 1);
        }
    }
}
