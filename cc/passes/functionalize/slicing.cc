// A session prunes inside a V1 loop, while a While runs whole. Where that difference would show,
// the results that need less get a loop of their own, as long as no stateful node is in both.
#include <map>

#include "cc/passes/functionalize/disjoint_sets.h"
#include "cc/passes/functionalize/frames.h"
#include "cc/passes/functionalize/needs.h"
#include "cc/passes/functionalize/stages.h"

namespace sluice::functionalize {
namespace {

// A loop with more results stays whole, since each result costs a walk over it.
constexpr int kMostExits = 256;

struct Needs {
  NeedSet effects = kNoNeeds;
  NeedSet feeds = kNoNeeds;
  Formula entered = kTrue;  // Of an Exit: when the Enter nodes behind it are all live.
};

class Slicer {
 public:
  Slicer(Graph& graph, Body& body)
      : graph_(graph), body_(body), frames_(body.nodes), sets_(body.nodes.size()) {
    for (Node* node : body.nodes) {
      node->ForEachSource([&](Node* source) {
        if (source->kind == Kind::kExit) used_.insert(source);
      });
      if (node->requested) used_.insert(node);
      if (node->state == State::kEffect) needs_[node].effects = sets_.NewMember();
      if (IsPlaceholder(node)) needs_[node].feeds = sets_.NewMember();
    }
  }

  void Run() {
    absl::flat_hash_set<const Frame*> done;
    for (Node* node : OuterOrder()) {
      if (node->kind == Kind::kExit) {
        if (done.insert(frames_.Of(node)).second) Slice(*frames_.Of(node));
      } else {
        node->ForEachSource([&](Node* source) { Include(node, source); });
      }
    }
  }

 private:
  // The nodes outside all loops and the outermost Exits, each Exit after all inputs of its loop.
  Nodes OuterOrder() {
    Nodes roots = frames_.all().front().nodes;
    std::vector<Node> saved;
    Nodes exits;
    for (Frame& frame : frames_.all()) {
      if (frame.depth != 1) continue;
      Node* entry = graph_.AddMarker(Kind::kOp, frame.name, tensorflow::DT_BOOL, Shape());
      for (Node* node : frame.nodes) {
        if (node->kind == Kind::kEnter) {
          node->ForEachSource([&](Node* source) { entry->controls.push_back(source); });
        } else if (node->kind == Kind::kExit) {
          exits.push_back(node);
          saved.push_back(*node);
          node->inputs.clear();
          node->controls = {entry};
        }
      }
    }
    roots.insert(roots.end(), exits.begin(), exits.end());
    const Nodes order = graph_.Sorted(roots);
    for (int i = 0; i < exits.size(); ++i) *exits[i] = std::move(saved[i]);
    return order;
  }

  void Include(const Node* node, const Node* source) {
    const auto found = needs_.find(source);
    if (found == needs_.end()) return;
    const Needs more = found->second;
    Needs& needs = needs_[node];
    needs.effects = sets_.Union(needs.effects, more.effects);
    needs.feeds = sets_.Union(needs.feeds, more.feeds);
  }

  bool IsEntry(const Node* node) const {
    return node->kind == Kind::kEnter && frames_.Of(node)->depth == 1;
  }

  // The nodes in the loop that `exits` depend on, with themselves first.
  Nodes Closure(Nodes exits) const {
    NodeSet seen(exits.begin(), exits.end());
    for (size_t i = 0; i < exits.size(); ++i) {
      if (IsEntry(exits[i])) continue;
      exits[i]->ForEachSource([&](Node* source) {
        if (seen.insert(source).second) exits.push_back(source);
      });
    }
    return exits;
  }

  void Gather(const Node* exit, const Nodes& closure) {
    for (const Node* node : closure) {
      Include(exit, node);
      if (!IsEntry(node)) continue;
      node->ForEachSource([&](Node* source) { Include(exit, source); });
      Formula& entered = needs_[exit].entered;
      entered = graph_.formulas().And(entered, node->conditions[0]);
    }
  }

  void Slice(const Frame& frame) {
    Nodes exits;
    for (Node* node : frame.nodes) {
      if (node->kind == Kind::kExit) exits.push_back(node);
    }
    if (exits.size() > kMostExits) {
      Gather(exits[0], Closure(exits));
      for (const Node* exit : exits) Include(exit, exits[0]);
      return;
    }
    DisjointSets slices(exits.size());
    NodeMap<int> owners;
    for (int i = 0; i < exits.size(); ++i) {
      const Nodes closure = Closure({exits[i]});
      Gather(exits[i], closure);
      for (const Node* node : closure) {
        if (node->state == State::kPure || node->replicable) continue;
        slices.Join(i, owners.try_emplace(node, i).first->second);
      }
    }
    JoinAlike(exits, slices);
    std::map<int, Nodes> separate;
    for (int i = 0; i < exits.size(); ++i) {
      if (slices.Find(i) != 0) separate[slices.Find(i)].push_back(exits[i]);
    }
    for (const auto& [first, members] : separate) {
      MoveToCopy(members, graph_.FreshName(frame.name + "/slice"));
    }
  }

  // Results in use stay together unless their effects or liveness differ. An unused one joins the
  // first that already needs all that it does.
  void JoinAlike(const Nodes& exits, DisjointSets& slices) {
    const bool none_used = absl::c_none_of(exits, [&](Node* exit) { return used_.contains(exit); });
    std::vector<std::pair<int, Needs>> leaders;
    for (const bool used : {true, false}) {
      for (int i = 0; i < exits.size(); ++i) {
        if ((none_used || used_.contains(exits[i])) != used) continue;
        const Needs own = needs_[exits[i]];
        const auto leader = absl::c_find_if(leaders, [&](const auto& candidate) {
          const Needs& theirs = candidate.second;
          return used ? theirs.effects == own.effects && theirs.entered == own.entered
                      : sets_.Contains(theirs.effects, own.effects) &&
                            sets_.Contains(theirs.feeds, own.feeds) &&
                            graph_.formulas().Implies(theirs.entered, own.entered);
        });
        if (leader == leaders.end()) {
          leaders.push_back({i, own});
        } else {
          slices.Join(i, leader->first);
          leader->second.feeds = sets_.Union(leader->second.feeds, own.feeds);
        }
      }
    }
  }

  void MoveToCopy(const Nodes& exits, const std::string& frame_name) {
    const Nodes closure = Closure(exits);
    NodeMap<Node*> copies;
    for (int i = 0; i < closure.size(); ++i) {
      Node* copy = closure[i];
      if (i >= exits.size()) {
        copy = graph_.Copy(closure[i]);
        copy->def->set_name(graph_.FreshName(copy->name()));
        body_.nodes.push_back(copy);
      }
      copies[closure[i]] = copy;
    }
    for (const Node* node : closure) {
      Node* copy = copies.at(node);
      if (IsEntry(node)) {
        copy->set_attr("frame_name").set_s(frame_name);
        continue;
      }
      for (Value& input : copy->inputs) input.node = copies.at(input.node);
      for (Node*& control : copy->controls) control = copies.at(control);
    }
  }

  Graph& graph_;
  Body& body_;
  Frames frames_;
  NeedSets sets_;
  NodeMap<Needs> needs_;
  NodeSet used_;
};

}  // namespace

void SliceLoops(Graph& graph, Body& body) {
  if (body.usage == Usage::kWhole || !HasFrames(body.nodes)) return;
  Slicer(graph, body).Run();
  body.nodes = graph.Sorted(body.nodes);
}

}  // namespace sluice::functionalize
